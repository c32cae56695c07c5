# Gynaecological pelvis: 45 Gy in 25 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: gynaecological
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 7
fractions: 25
structures:
  PTV:
    role: target
    prescription_gy: 45
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  Bowel: {aliases: SmallBowel, goals: [{metric: V40, at_most: 30%}]}
  Bladder: {goals: [{metric: V45, at_most: 35%}]}
  BoneMarrow: {goals: [{metric: V10, at_most: 90%}, {metric: V20, at_most: 75%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
