# Partial brain: 60 Gy in 30 fractions.
# A starting point for research, to be checked against your own clinic's limits.
name: brain
source: the University of Wisconsin's planning templates, PortPy and an NCCN table (secondary sources)
beams: 7
fractions: 30
structures:
  PTV:
    role: target
    prescription_gy: 60
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  Brainstem: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  OpticChiasm: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  OpticNerve_L: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  OpticNerve_R: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  Retina_L: {goals: [{metric: D0.03cc, at_most: 45}]}
  Retina_R: {goals: [{metric: D0.03cc, at_most: 45}]}
  Lens_L: {goals: [{metric: D0.03cc, at_most: 7}]}
  Lens_R: {goals: [{metric: D0.03cc, at_most: 7}]}
  Cochlea_L: {goals: [{metric: mean, at_most: 30}]}
  Cochlea_R: {goals: [{metric: mean, at_most: 30}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
