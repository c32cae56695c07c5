# Whole breast: 40.05 Gy in 15 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: breast
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 5
fractions: 15
structures:
  PTV:
    role: target
    prescription_gy: 40.05
    goals: [{metric: D95, at_least: 95%}, {metric: D2, at_most: 107%}]
  Heart: {goals: [{metric: mean, at_most: 3.2}]}
  Lung_Ipsilateral: {side: same, goals: [{metric: V16, at_most: 15%}, {metric: V8, at_most: 35%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
