protocol: prostate
cases: synthetic
count: 4000
val_count: 16
run_dir: runs/prostate
minutes: 60
validate_every: 200
game: {other_beams: [3, 4, 6, 7, 8, 9], other_beams_share: 0.4}
