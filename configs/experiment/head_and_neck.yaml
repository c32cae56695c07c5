# Set cases= to the directory of OpenKBP training patients.
protocol: head_and_neck
cases: ''
run_dir: runs/head_and_neck
minutes: 60
validate_every: 150
game: {other_beams: [5, 6, 8, 9], other_beams_share: 0.25}
