# Four cores.
backend: ray
actors: {count: 3, cpus: 1}
learners: {count: 1, cpus: 1}
