# Oropharynx with a simultaneous integrated boost: 70, 63 and 56 Gy in 35 fractions.
name: head_and_neck
beams: 7
fractions: 35
skin_crop_mm: 3
ring_mm: 20
smoothing: 0.3
class_solutions_deg: [[44, 94, 148, 208, 246, 302, 356]]
structures:
  PTV70:
    role: target
    required: true
    prescription_gy: 70
    weight: 30
    weight_range: [15, 60]
    penalties: [{type: underdose, dose_gy: 71, weight: 2}, {type: overdose, dose_gy: 72, weight: 2}]
    linear: [{type: ramp, dose_gy: 71, slope_under: 1, slope_over: 0.5}, {type: ramp, dose_gy: 75, weight: 0.5}]
    goals: [{metric: D95, at_least: 70}, {metric: D2, at_most: 77}]
  SpinalCord:
    weight: 3
    weight_range: [1.5, 6]
    penalties: [{type: overdose, dose_gy: 35, weight: 2}]
    linear: [{type: ramp, dose_gy: 35}]
    goals: [{metric: D0.03cc, at_most: 45}]
  Brainstem:
    weight: 2
    weight_range: [1, 4]
    penalties: [{type: overdose, dose_gy: 40, weight: 2}]
    linear: [{type: ramp, dose_gy: 40}]
    goals: [{metric: D0.03cc, at_most: 54}]
  PTV63:
    role: target
    prescription_gy: 63
    weight: 15
    weight_range: [7.5, 30]
    penalties: [{type: underdose, dose_gy: 64, weight: 2}, {type: overdose, dose_gy: 66, weight: 0.5, falloff_gy_per_mm: 0.7}]
    linear: [{type: ramp, dose_gy: 64, slope_under: 1, slope_over: 0.2}]
    goals: [{metric: D95, at_least: 59.85}]
  PTV56:
    role: target
    prescription_gy: 56
    weight: 20
    weight_range: [10, 40]
    penalties: [{type: underdose, dose_gy: 57, weight: 2}, {type: overdose, dose_gy: 59, weight: 0.5, falloff_gy_per_mm: 0.7}]
    linear: [{type: ramp, dose_gy: 57, slope_under: 1, slope_over: 0.2}]
    goals: [{metric: D95, at_least: 53.2}]
  Parotid_L: &parotid
    weight: 1
    weight_range: [0.4, 2.5]
    penalties: [{type: overdose, dose_gy: 10, weight: 0.55}]
    linear: [{type: max_mean, alpha: 0, weight: 0.3}]
    goals: [{metric: mean, at_most: 26}]
  Parotid_R: *parotid
  Larynx:
    weight: 0.5
    weight_range: [0.2, 1.25]
    penalties: [{type: overdose, dose_gy: 25, weight: 0.25}]
    linear: [{type: max_mean, alpha: 0, weight: 0.3}]
    goals: [{metric: mean, at_most: 45}]
  Esophagus:
    weight: 0.5
    weight_range: [0.2, 1.25]
    penalties: [{type: overdose, dose_gy: 25, weight: 0.25}]
    linear: [{type: max_mean, alpha: 0, weight: 0.3}]
    goals: [{metric: mean, at_most: 45}]
  Mandible:
    weight: 0.5
    weight_range: [0.2, 1.25]
    penalties: [{type: overdose, dose_gy: 40, weight: 1, falloff_gy_per_mm: 1.2}]
    linear: [{type: ramp, dose_gy: 55}, {type: ramp, dose_gy: 72, weight: 4}]
    goals: [{metric: D1cc, at_most: 75}]
  Ring:
    role: ring
    weight: 2
    weight_range: [1, 4]
    penalties: [{type: overdose, dose_gy: 20, weight: 0.75, falloff_gy_per_mm: 2}]
    linear: [{type: ramp, dose_gy: 50}, {type: ramp, dose_gy: 70, weight: 4}]
  NormalTissue:
    role: body
    weight: 4
    weight_range: [2, 8]
    penalties: [{type: overdose, dose_gy: 15, weight: 0.5, falloff_gy_per_mm: 2}]
    linear: [{type: ramp, dose_gy: 35, weight: 2}]
    goals: [{metric: D1cc, at_most: 73.5}]
