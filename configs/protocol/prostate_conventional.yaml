# Prostate: 78 Gy in 39 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: prostate_conventional
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 7
fractions: 39
structures:
  PTV:
    role: target
    aliases: [PTV_High, PTV_Prostate, PTVp]
    prescription_gy: 78
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  Rectum:
    goals:
      - {metric: V50, at_most: 50%}
      - {metric: V60, at_most: 35%}
      - {metric: V65, at_most: 25%}
      - {metric: V70, at_most: 20%}
      - {metric: V75, at_most: 15%}
  Bladder: {goals: [{metric: V65, at_most: 50%}, {metric: V70, at_most: 35%}, {metric: V75, at_most: 25%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
