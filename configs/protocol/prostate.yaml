# Prostate or prostate bed, with or without pelvic nodes: 68 and 56 Gy in 34 fractions.
name: prostate
beams: 5
fractions: 34
skin_crop_mm: 3
ring_mm: 20
smoothing: 0.15
class_solutions_deg: [[80, 134, 182, 228, 278]]
structures:
  PTV:
    role: target
    required: true
    aliases: [PTV_68, PTV_High, PTV_Prostate, PTVp]
    prescription_gy: 68
    weight: 30
    weight_range: [15, 60]
    penalties: [{type: underdose, dose_gy: 69, weight: 2}, {type: overdose, dose_gy: 70}]
    linear: [{type: ramp, dose_gy: 69, slope_under: 1, slope_over: 0.5}]
    goals: [{metric: D95, at_least: 68}, {metric: D2, at_most: 74.8}]
  PTV_Nodes:
    role: target
    aliases: [PTV_56, PTV_Low, PTVn]
    prescription_gy: 56
    weight: 20
    weight_range: [10, 40]
    penalties: [{type: underdose, dose_gy: 57, weight: 2}, {type: overdose, dose_gy: 59, weight: 0.5, falloff_gy_per_mm: 0.7}]
    linear: [{type: ramp, dose_gy: 57, slope_under: 1, slope_over: 0.2}]
    goals: [{metric: D95, at_least: 53.2}]
  Rectum:
    weight: 2
    weight_range: [0.8, 5]
    penalties: [{type: overdose, dose_gy: 15, weight: 0.12}]
    linear: [{type: max_mean, alpha: 0.1, weight: 0.4}]
    goals: [{metric: V50, at_most: 50}, {metric: V65, at_most: 25}, {metric: mean, at_most: 45}, {metric: D0.03cc, at_most: 74.8}]
  Bladder:
    weight: 1
    weight_range: [0.4, 2.5]
    penalties: [{type: overdose, dose_gy: 15, weight: 0.16}]
    linear: [{type: max_mean, alpha: 0.1, weight: 0.4}]
    goals: [{metric: V65, at_most: 50}, {metric: mean, at_most: 45}, {metric: D0.03cc, at_most: 74.8}]
  Femur_Head_L: &femoral_head
    weight: 0.5
    weight_range: [0.2, 1.25]
    penalties: [{type: overdose, dose_gy: 20, weight: 0.2}]
    linear: [{type: ramp, dose_gy: 25}]
    goals: [{metric: V50, at_most: 5}]
  Femur_Head_R: *femoral_head
  PenileBulb:
    weight: 0.25
    weight_range: [0.1, 0.6]
    penalties: [{type: overdose, dose_gy: 30, weight: 0.05}]
    linear: [{type: max_mean, alpha: 0, weight: 0.3}]
    goals: [{metric: mean, at_most: 52.5}]
  Ring:
    role: ring
    weight: 2
    weight_range: [1, 4]
    penalties: [{type: overdose, dose_gy: 20, weight: 0.4, falloff_gy_per_mm: 2}]
    linear: [{type: ramp, dose_gy: 50}]
  NormalTissue:
    role: body
    weight: 10
    weight_range: [5, 20]
    penalties: [{type: overdose, dose_gy: 20, weight: 1, falloff_gy_per_mm: 2}]
    linear: [{type: ramp, dose_gy: 35, weight: 2}]
    goals: [{metric: D1cc, at_most: 71.4}]
