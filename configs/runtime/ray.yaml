# Two actors on this machine; the learner shares their cores.
backend: ray
actors: {count: 2, cpus: 1}
learners: {count: 1, cpus: 0}
