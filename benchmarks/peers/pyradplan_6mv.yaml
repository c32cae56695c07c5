# Our pencil beam, fitted to pyRadPlan's generic photon beam in water: its summed beamlets in 5×5 and 10×10 cm fields.
name: pyradplan_6mv
sad_mm: 1000.0
primary:
  amplitude: 1.2938
  growth_per_mm: 0.0
  attenuation_per_mm: 0.0052315
  hardening_per_mm2: 1.2029e-06
  surface_deficit: 1.0
  buildup_mm: 3.1209
  narrow_sigma_mm: 2.05
  wide_sigma_mm: 4.5457
  wide_share: 0.30542
scatter:
  amplitude: 0.015971
  growth_per_mm: 0.33447
  attenuation_per_mm: 0.0097137
  hardening_per_mm2: 9.2424e-06
  surface_deficit: -1.5808
  buildup_mm: 16.003
  narrow_sigma_mm: 21.357
  wide_sigma_mm: 25.865
  wide_share: 0.00075484
off_axis:
  radius_mm: 50.0
  slope: -0.0027066
  bend: 0.0042294
  softening_per_mm: -1.5551e-05
