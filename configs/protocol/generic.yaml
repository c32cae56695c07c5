# Any site. Only the organs that a case has are used, and every shipped protocol looks up here those that it does not
# list. Limits are for about 2 Gy a fraction.
# A starting point for research, to be checked against your own clinic's limits.
name: generic
source: limits in common use, compiled by the project and not checked against primary sources
beams: 7
fractions: 30
structures:
  PTV:
    role: target
    goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]
  SpinalCord: {goals: [{metric: D0.03cc, at_most: 45, priority: hard}]}
  SpinalCanal: {goals: [{metric: D0.03cc, at_most: 50, priority: hard}]}
  CaudaEquina: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  Brainstem: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  OpticChiasm: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  OpticNerve: {goals: [{metric: D0.03cc, at_most: 54, priority: hard}]}
  Brain: {minus: [GTV], aliases: [Cerebellum, TemporalLobe], goals: [{metric: D33, at_most: 60}]}
  Hippocampus: {goals: [{metric: D40, at_most: 7.3}]}
  Pituitary: {aliases: Hypothalamus, goals: [{metric: mean, at_most: 45}]}
  Eye: {aliases: [Retina, Cornea, Orbit], goals: [{metric: D0.03cc, at_most: 45}]}
  Lens: {goals: [{metric: D0.03cc, at_most: 7}]}
  Lacrimal: {goals: [{metric: mean, at_most: 26}]}
  Cochlea: {aliases: InnerEar, goals: [{metric: mean, at_most: 45}]}
  Parotid: {goals: [{metric: mean, at_most: 26}]}
  Submandibular: {goals: [{metric: mean, at_most: 39}]}
  OralCavity: {goals: [{metric: mean, at_most: 40}]}
  Lips: {goals: [{metric: mean, at_most: 20}]}
  Pharynx: {goals: [{metric: mean, at_most: 50}]}
  Larynx: {aliases: Glottis, goals: [{metric: mean, at_most: 45}]}
  Thyroid: {goals: [{metric: mean, at_most: 45}]}
  Mandible: {aliases: TemporomandibularJoint, goals: [{metric: D1cc, at_most: 107%}]}
  BrachialPlexus: {aliases: SacralPlexus, goals: [{metric: D0.03cc, at_most: 66}]}
  Esophagus: {goals: [{metric: mean, at_most: 34}]}
  Lungs: {minus: GTV, goals: [{metric: V20, at_most: 30%}, {metric: mean, at_most: 18}]}
  Heart: {goals: [{metric: mean, at_most: 26}]}
  CoronaryLAD: {goals: [{metric: mean, at_most: 15}]}
  Pacemaker: {goals: [{metric: D0.03cc, at_most: 2}]}
  Trachea:
    aliases: [BronchialTree, GreatVessels, Aorta, ChestWall, Rib, Urethra, Ureter, Carotid]
    goals:
      - {metric: D0.03cc, at_most: 108%}
  Breast: {goals: [{metric: mean, at_most: 4}]}
  Liver: {minus: GTV, goals: [{metric: mean, at_most: 30}]}
  Kidney: {goals: [{metric: mean, at_most: 18}]}
  Stomach: {aliases: [Duodenum, SmallBowel], goals: [{metric: D0.5cc, at_most: 55, priority: hard}]}
  LargeBowel: {aliases: [Sigmoid, Gallbladder], goals: [{metric: D0.5cc, at_most: 60}]}
  Bowel: {goals: [{metric: V45, at_most: 195 cc}]}
  Spleen: {goals: [{metric: mean, at_most: 10}]}
  Pancreas: {goals: [{metric: mean, at_most: 30}]}
  Rectum: {aliases: RectalWall, goals: [{metric: V50, at_most: 50%}, {metric: V65, at_most: 25%}]}
  Bladder: {aliases: BladderWall, goals: [{metric: V65, at_most: 50%}]}
  AnalCanal: {goals: [{metric: mean, at_most: 40}]}
  PenileBulb: {goals: [{metric: mean, at_most: 52.5}]}
  Genitals: {goals: [{metric: V30, at_most: 35%}]}
  Ovary: {goals: [{metric: mean, at_most: 5}]}
  Testis: {goals: [{metric: mean, at_most: 3}]}
  Uterus: {aliases: [Cervix, Vagina, Prostate, SeminalVesicles], goals: [{metric: mean, at_most: 45}]}
  FemoralHead: {aliases: HumeralHead, goals: [{metric: V50, at_most: 5%}]}
  BoneMarrow: {goals: [{metric: V10, at_most: 90%}, {metric: V20, at_most: 75%}]}
  Skin: {goals: [{metric: D1cc, at_most: 100%}]}
  Ring: {role: ring}
  NormalTissue: {role: body, goals: [{metric: D1cc, at_most: 105%}]}
