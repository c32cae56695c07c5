name: generic_6mv
sad_mm: 1000.0
primary:
  amplitude: 1.2982
  growth_per_mm: 0.0
  attenuation_per_mm: 0.0044296
  hardening_per_mm2: 0.0
  surface_deficit: 0.69726
  buildup_mm: 5.6227
  narrow_sigma_mm: 2.2723
  wide_sigma_mm: 9.0
  wide_share: 0.16132
scatter:
  amplitude: 0.088341
  growth_per_mm: 0.036369
  attenuation_per_mm: 0.0056558
  hardening_per_mm2: 0.0
  surface_deficit: -1.8764
  buildup_mm: 8.0217
  narrow_sigma_mm: 21.056
  wide_sigma_mm: 36.0
  wide_share: 1.0
off_axis:
  radius_mm: 50.0
  slope: 0.02741
  bend: 0.040475
  softening_per_mm: 6.9467e-05
clearance:
  head_face_mm: 415.0
  head_radius_mm: 380.0
  couch_width_mm: 530.0
  couch_thickness_mm: 50.0
  margin_mm: 30.0
mlc:
  name: Millennium 120
  leaves: [[10, 10.0], [40, 5.0], [10, 10.0]]
  speed_mm_per_s: 25.0
  least_gap_mm: 0.5
  dosimetric_gap_mm: 1.2
  span_mm: 150.0
  transmission: 0.015
  jaws: tracking
  jaw_overtravel_mm: [20.0, 100.0]
output:
  energy_mv: 6.0
  mu_per_min: 400.0
  gy_per_mu: 0.01
  ssd_mm: 1000.0
  depth_mm: 15.0
motion:
  gantry_deg_per_s: 6.0
  couch_move_s: 30.0
