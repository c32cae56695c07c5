# Stereotactic prostate treatment: 36.25 Gy in 5 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: prostate_sbrt
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 9
fractions: 5
structures:
  PTV:
    role: target
    aliases: [PTV_High, PTV_Prostate, PTVp]
    prescription_gy: 36.25
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 115%}]
  Rectum:
    goals:
      - {metric: D0.03cc, at_most: 38, priority: hard}
      - {metric: V29, at_most: 20%}
      - {metric: V18, at_most: 50%}
  Bladder: {goals: [{metric: D0.03cc, at_most: 39, priority: hard}, {metric: V18, at_most: 50%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
