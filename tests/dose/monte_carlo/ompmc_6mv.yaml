name: ompmc_6mv
sad_mm: 1000.0
primary:
  amplitude: 1.3577
  growth_per_mm: 0.0
  attenuation_per_mm: 0.0047864
  hardening_per_mm2: 0.0
  surface_deficit: 0.87005
  buildup_mm: 4.0771
  narrow_sigma_mm: 1.3507
  wide_sigma_mm: 5.1342
  wide_share: 0.16934
scatter:
  amplitude: 0.030837
  growth_per_mm: 0.12968
  attenuation_per_mm: 0.0080892
  hardening_per_mm2: 4.8962e-06
  surface_deficit: 0.7106
  buildup_mm: 20.0
  narrow_sigma_mm: 12.0
  wide_sigma_mm: 36.0
  wide_share: 0.70537
off_axis:
  radius_mm: 50.0
  slope: -0.0013954
  bend: 0.0057546
  softening_per_mm: -4.9745e-05
clearance:
  head_face_mm: 415.0
  head_radius_mm: 380.0
  couch_width_mm: 530.0
  couch_thickness_mm: 50.0
  margin_mm: 30.0
