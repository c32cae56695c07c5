# Brain radiosurgery, for one or many lesions: 20 Gy in 1 fraction. Organs take their limits, and the brain its V12, V20
# or V24, from ../tolerance/organs.yaml. R50 is set by the volume of each lesion.
# A starting point for research, to be checked against your own clinic's limits.
name: brain_srs
source: AAPM TG-101 and HyTEC for organs (secondary sources); the project's own limits for conformity and gradient
beams: 11
fractions: 1
falloff_percent_per_mm: 10
structures:
  PTV:
    role: target
    prescription_gy: 20
    goals:
      - {metric: D95, at_least: 100%}
      - {metric: D2, at_most: 145%}
      - {metric: CI, at_most_by_cc: [[0.1, 1.6], [0.5, 1.4], [2, 1.2]]}
      - {metric: R50, at_most_by_cc: [[0.02, 40], [0.1, 15.5], [0.5, 8.6], [2, 5.8], [5, 4.6], [20, 3.9]]}
  Brain: {minus: GTV}
  Brainstem: {}
  OpticChiasm: {}
  OpticNerve_L: {}
  OpticNerve_R: {}
  Ring: {role: ring, weight: 5}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
