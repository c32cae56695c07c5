# Prostate: 60 Gy in 20 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: prostate_moderate
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 7
fractions: 20
structures:
  PTV:
    role: target
    aliases: [PTV_High, PTV_Prostate, PTVp]
    prescription_gy: 60
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  Rectum:
    goals:
      - {metric: V20, at_most: 85%}
      - {metric: V30, at_most: 57%}
      - {metric: V40, at_most: 38%}
      - {metric: V50, at_most: 22%}
      - {metric: V60, at_most: 1%}
  Bladder: {goals: [{metric: V40, at_most: 50%}, {metric: V48, at_most: 25%}, {metric: V60, at_most: 3%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
