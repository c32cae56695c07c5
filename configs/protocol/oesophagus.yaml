# Oesophagus: 50.4 Gy in 28 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: oesophagus
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 7
fractions: 28
structures:
  PTV:
    role: target
    prescription_gy: 50.4
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  SpinalCord: {goals: [{metric: D0.03cc, at_most: 45, priority: hard}]}
  Lungs: {goals: [{metric: V20, at_most: 30%}, {metric: mean, at_most: 18}]}
  Heart: {goals: [{metric: mean, at_most: 30}]}
  Liver: {goals: [{metric: mean, at_most: 25}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
