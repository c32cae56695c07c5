# Whole breast or chest wall: 26 Gy in 5 fractions. The heart's limit is that of breast.yaml, scaled by the prescription.
# A starting point for research, to be checked against your own clinic's limits.
name: breast_five_fractions
source: the FAST-Forward trial's limits for the target and the lung (secondary source); the project's for the heart
beams: 5
fractions: 5
structures:
  PTV:
    role: target
    prescription_gy: 26
    goals: [{metric: D95, at_least: 95%}, {metric: V107%, at_most: 2%}, {metric: D0.03cc, at_most: 110%}]
  Heart: {goals: [{metric: mean, at_most: 2.1}]}
  Lung_Ipsilateral: {side: same, goals: [{metric: V8, at_most: 15%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
