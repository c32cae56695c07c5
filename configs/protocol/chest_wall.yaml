# Chest wall or breast: 50 Gy in 25 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: chest_wall
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 5
fractions: 25
structures:
  PTV:
    role: target
    prescription_gy: 50
    goals: [{metric: D95, at_least: 95%}, {metric: D2, at_most: 107%}]
  Heart: {goals: [{metric: mean, at_most: 4}]}
  Lung_Ipsilateral: {side: same, goals: [{metric: V20, at_most: 15%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
