# generic_6mv as release 0.2.0 shipped it.
name: generic_6mv
sad_mm: 1000.0
primary:
  amplitude: 1.3051
  growth_per_mm: 0.0
  attenuation_per_mm: 0.0045131
  hardening_per_mm2: 0.0
  surface_deficit: 0.69346
  buildup_mm: 5.6706
  narrow_sigma_mm: 2.1457
  wide_sigma_mm: 5.7228
  wide_share: 0.1793
scatter:
  amplitude: 0.05702
  growth_per_mm: 0.066292
  attenuation_per_mm: 0.0064462
  hardening_per_mm2: 1.6138e-06
  surface_deficit: -3.0
  buildup_mm: 7.8506
  narrow_sigma_mm: 12.0
  wide_sigma_mm: 36.0
  wide_share: 0.94946
