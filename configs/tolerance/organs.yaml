# Organ tolerance by number of fractions. A starting point for research, to be checked against your own clinic's limits.
#
# Each limit has a type and `dose_gy`, which maps a number of fractions to the dose of the whole course:
#   max     the near-maximum dose, D0.03cc
#   mean    the mean dose
#   dose    the minimum dose in the hottest `volume_cc`
#   volume  at most `volume_cc` receives the dose; the volume also depends on the number of fractions
#   spared  at least `volume_cc` receives less than the dose
#
# The columns for 1, 3 and 5 fractions are AAPM TG-101's, and those of the brain and the lungs are HyTEC's, all read in
# transcriptions. The column for 8 fractions is from the University of Wisconsin's lung template.
source: >-
  AAPM TG-101, HyTEC for brain and lung, and a University of Wisconsin template for 8 fractions (secondary sources)
# Keys are the organ identities of names.yaml. `aliases` are organs without published limits, which take these.
organs:
  optic_nerve:
    aliases: [optic_chiasm]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 10, 3: 17.4, 5: 25}}
      - {type: dose, priority: hard, volume_cc: 0.2, dose_gy: {1: 8, 3: 15.3, 5: 23}}
  cochlea:
    aliases: [inner_ear]
    limits:
      - {type: max, dose_gy: {1: 9, 3: 17.1, 5: 25}}
  brainstem:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 15, 3: 23.1, 5: 31}}
      - {type: dose, priority: hard, volume_cc: 0.5, dose_gy: {1: 10, 3: 18, 5: 23}}
  spinal_canal:  # the cord's maximum; its volume limit does not apply to a contour that adjoins a vertebral target
    limits:
      - {type: max, priority: hard, dose_gy: {1: 14, 3: 21.9, 5: 30}}
  spinal_cord:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 14, 3: 21.9, 5: 30}}
      - {type: dose, priority: hard, volume_cc: 0.35, dose_gy: {1: 10, 3: 18, 5: 23}}
  cauda_equina:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 16, 3: 24, 5: 32}}
      - {type: dose, priority: hard, volume_cc: 5, dose_gy: {1: 14, 3: 21.9, 5: 30}}
  sacral_plexus:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 16, 3: 24, 5: 32}}
      - {type: dose, volume_cc: 5, dose_gy: {1: 14.4, 3: 22.5, 5: 30}}
  brachial_plexus:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 17.5, 3: 24, 5: 30.5}}
      - {type: dose, volume_cc: 3, dose_gy: {1: 14, 3: 20.4, 5: 27}}
  esophagus:
    aliases: [pharynx]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 15.4, 3: 25.2, 5: 35, 8: 40}}
      - {type: dose, volume_cc: 5, dose_gy: {1: 11.9, 3: 17.7, 5: 19.5}}
  heart:
    aliases: [coronary_lad]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 22, 3: 30, 5: 38, 8: 44}}
      - {type: dose, volume_cc: 15, dose_gy: {1: 16, 3: 24, 5: 32}}
  great_vessels:
    aliases: [aorta, carotid]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 37, 3: 45, 5: 53}}
      - {type: dose, volume_cc: 10, dose_gy: {1: 31, 3: 39, 5: 47}}
  trachea:
    aliases: [bronchial_tree, larynx, glottis]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 20.2, 3: 30, 5: 40, 8: 44}}
      - {type: dose, volume_cc: 4, dose_gy: {1: 10.5, 3: 15, 5: 16.5}}
  rib:
    aliases: [chest_wall, mandible, temporomandibular_joint]
    limits:
      - {type: max, dose_gy: {1: 30, 3: 36.9, 5: 43}}
  skin:
    limits:
      - {type: max, dose_gy: {1: 26, 3: 33, 5: 39.5}}
      - {type: dose, volume_cc: 10, dose_gy: {1: 23, 3: 30, 5: 36.5}}
  stomach:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 12.4, 3: 22.2, 5: 32}}
      - {type: dose, volume_cc: 10, dose_gy: {1: 11.2, 3: 16.5, 5: 18}}
  duodenum:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 12.4, 3: 22.2, 5: 32}}
      - {type: dose, volume_cc: 5, dose_gy: {1: 11.2, 3: 16.5, 5: 18}}
  small_bowel:
    aliases: [bowel]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 15.4, 3: 25.2, 5: 35}}
      - {type: dose, volume_cc: 5, dose_gy: {1: 11.9, 3: 17.7, 5: 19.5}}
  rectum:
    aliases: [large_bowel, sigmoid, rectal_wall, anal_canal]
    limits:
      - {type: max, priority: hard, dose_gy: {1: 18.4, 3: 28.2, 5: 38}}
      - {type: dose, volume_cc: 20, dose_gy: {1: 14.3, 3: 24, 5: 25}}
  bladder_wall:
    limits:
      - {type: max, priority: hard, dose_gy: {1: 18.4, 3: 28.2, 5: 38}}
      - {type: dose, volume_cc: 15, dose_gy: {3: 16.8, 5: 18.3}}
  bladder:  # the volume limit of the wall does not apply to the whole organ with its contents
    limits:
      - {type: max, priority: hard, dose_gy: {1: 18.4, 3: 28.2, 5: 38}}
  urethra:  # the maximum of the bladder wall; these organs can lie inside a target, so coverage has priority
    aliases: [gallbladder, ureter]
    limits:
      - {type: max, dose_gy: {1: 18.4, 3: 28.2, 5: 38}}
  penile_bulb:
    limits:
      - {type: max, dose_gy: {3: 42, 5: 50}}
      - {type: dose, volume_cc: 3, dose_gy: {3: 21.9, 5: 30}}
  femoral_head:
    limits:
      - {type: dose, volume_cc: 10, dose_gy: {3: 21.9, 5: 30}}
  liver:
    limits:
      - {type: spared, volume_cc: 700, dose_gy: {1: 9.1, 3: 19.2, 5: 21}}
  kidney:
    both_sides: true
    limits:
      - {type: spared, volume_cc: 200, dose_gy: {1: 8.4, 3: 16, 5: 17.5}}
  lung:
    both_sides: true
    stereotactic_only: true
    limits:
      - {type: mean, dose_gy: {3: 8, 5: 8}}
  brain:
    stereotactic_only: true
    limits:
      # HyTEC's volumes are applied to one lesion. The allowance for each further lesion is the project's own: it is about
      # the V12 of a lesion of 0.3 cc.
      - {type: volume, volume_cc: {1: 10, 3: 20, 5: 20}, further_lesion_cc: 2.5, dose_gy: {1: 12, 3: 20, 5: 24}}
