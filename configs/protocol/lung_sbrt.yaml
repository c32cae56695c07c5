# Stereotactic lung treatment: 50 Gy in 5 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: lung_sbrt
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 9
fractions: 5
structures:
  PTV:
    role: target
    prescription_gy: 50
    goals:
      - {metric: D95, at_least: 100%}
      - {metric: D2, at_most: 140%}
      - {metric: CI, at_most: 1.2}
      - {metric: R50, at_most_by_cc: [[1.8, 5.9], [22, 4.5], [50, 4.0], [163, 2.9]]}
  SpinalCord: {goals: [{metric: D0.03cc, at_most: 30, priority: hard}]}
  BrachialPlexus: {goals: [{metric: D0.03cc, at_most: 32, priority: hard}]}
  Esophagus: {goals: [{metric: D0.03cc, at_most: 105%, priority: hard}]}
  Heart: {goals: [{metric: D0.03cc, at_most: 105%, priority: hard}]}
  BronchialTree: {goals: [{metric: D0.03cc, at_most: 105%, priority: hard}]}
  Trachea: {goals: [{metric: D0.03cc, at_most: 105%, priority: hard}]}
  GreatVessels: {goals: [{metric: D0.03cc, at_most: 105%, priority: hard}]}
  Lungs: {minus: GTV, goals: [{metric: V20, at_most: 10%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
