# A few minutes on two cores, from random weights, on synthetic prostates.
cases: synthetic
run_dir: runs/demo
minutes: 2
validate_every: 40
learner: {halving_steps: 1500, averaging: 0.99, window: 60, steps_per_episode: 6}
