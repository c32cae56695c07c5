# The goals of head_and_neck without its written penalties: 70, 63 and 56 Gy in 35 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: head_and_neck_goals
source: limits in common use, compiled by the project and not checked against primary sources
beams: 7
fractions: 35
smoothing: 0.3
class_solutions_deg: [[44, 94, 148, 208, 246, 302, 356]]
structures:
  PTV70: {role: target, prescription_gy: 70, goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]}
  PTV63: {role: target, prescription_gy: 63, goals: [{metric: D95, at_least: 95%}]}
  PTV56: {role: target, prescription_gy: 56, goals: [{metric: D95, at_least: 95%}]}
  SpinalCord: {goals: [{metric: D0.03cc, at_most: 45, priority: hard}]}
  Brainstem: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  Parotid_L: {goals: [{metric: mean, at_most: 26}]}
  Parotid_R: {goals: [{metric: mean, at_most: 26}]}
  Larynx: {goals: [{metric: mean, at_most: 45}]}
  Esophagus: {goals: [{metric: mean, at_most: 45}]}
  Mandible: {goals: [{metric: D1cc, at_most: 75}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
