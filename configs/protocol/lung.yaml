# Locally advanced lung cancer: 60 Gy in 30 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: lung
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 7
fractions: 30
structures:
  PTV:
    role: target
    prescription_gy: 60
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  SpinalCord: {goals: [{metric: D0.03cc, at_most: 48, priority: hard}]}
  Lungs: {minus: GTV, goals: [{metric: V20, at_most: 37%}, {metric: mean, at_most: 20}]}
  Heart: {goals: [{metric: V30, at_most: 50%}, {metric: mean, at_most: 20}]}
  Esophagus: {goals: [{metric: mean, at_most: 34}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
