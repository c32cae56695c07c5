# Stereotactic liver treatment: 50 Gy in 5 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: liver_sbrt
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 9
fractions: 5
structures:
  PTV:
    role: target
    prescription_gy: 50
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 130%}]
  SpinalCord: {goals: [{metric: D0.03cc, at_most: 25, priority: hard}]}
  Stomach: {goals: [{metric: D0.5cc, at_most: 30, priority: hard}]}
  Duodenum: {goals: [{metric: D0.5cc, at_most: 30, priority: hard}]}
  SmallBowel: {aliases: Bowel, goals: [{metric: D0.5cc, at_most: 30, priority: hard}]}
  LargeBowel: {goals: [{metric: D0.5cc, at_most: 30, priority: hard}]}
  Liver: {minus: GTV, goals: [{metric: mean, at_most: 15}, {metric: CV15, at_least: 700 cc}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
