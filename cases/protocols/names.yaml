# The vocabulary of structure names, in English, German, French, Spanish, Italian and Dutch.
# Case, accents, separators and word order do not matter, and abbreviations need not be listed.
# An organ's key is a spelling too, with its words joined by "_".

left: [l, lt, lft, left, li, links, linke, linker, linkes, g, gche, gauche, sx, sn, sin, sinistra, sinistro, izq, izda,
  izdo, izquierda, izquierdo]
right: [r, rt, rgt, right, re, rechts, rechte, rechter, rechtes, d, dt, dte, droit, droite, dx, destra, destro, der, dcha,
  dcho, derecha, derecho]
same: [ipsi, ipsilat, ipsilateral]  # the side of the target
opposite: [contra, contralat, contralateral, cnt]

body: [body, external, ext, patient, outline, body outline, patient outline, skin outline, outer contour,
  body contour, external contour, external roi, body surface, whole body, korper, koerper, aussenkontur,
  contour externe, externe, corps, cuerpo, contorno externo, corpo, esterno, lichaam]

# Words that do not affect which organ a name denotes.
filler: [oar, o, gland, glands, glnd, glnds, glandula, glande, ghiandola, gl, mask, roi, auto, ai, whole, mr, mri, ct,
  of, de, du, del, della, di]

# Words that mark a structure made for the optimiser or the set-up.
helper: [opt, opti, optim, prv, ring, rings, shell, couch, table, rail, rails, support, bolus, avoid,
  avoidance, dummy, tune, tuning, help, helper, hilf, aux, overlap, ovl, ol, minus, sub, crop, cropped, eval,
  exp, expanded, margin, marker, markers, fiducial, fiducials, bb, bbs, wire, iso, isocenter, isocentre, isodose, idl,
  artifact, artifacts, artefact, artefacts, override, hotspot, coldspot, rvr, nt, old, temp, tmp, headrest, tisch]

# Words that are not abbreviations, although a spelling begins with them.
complete_words: [test, luft]

# Words of a dose limit that is part of a name, as in "Cord max 45".
limit: [max, maximum, maximal, maximale, maxima, maximo, massima, massimo, mean, avg, average, median, mittel, mittlere,
  mittelwert, moy, moyenne, med, media, medio, gem, gemiddeld, gemiddelde, dose, dosis, limit, limite, grenze, below,
  under, unter, sous, bajo, sotto, onder]

# Structures that substitute for an organ that is not drawn, besides its PRV.
stand_ins: {spinal_canal: spinal_cord, rectal_wall: rectum, bladder_wall: bladder, glottis: larynx, aorta: great_vessels,
  orbit: eye, inner_ear: cochlea}
judged_without_target: [lung, liver, brain]  # so Lungs-GTV substitutes for the lungs

single:
  # Pelvis
  rectum: [rektum, recto, retto, anorectum, enddarm, endeldarm]
  rectal_wall: [rectum wall, rektumwand, paroi rectale, pared rectal, parete rettale]
  bladder: [urinary bladder, blase, harnblase, vessie, vejiga, vescica, blaas]
  bladder_wall: [blasenwand, paroi vesicale, pared vesical, parete vescicale]
  penile_bulb: [bulb, penis bulb, bulbus penis, bulbe penien, bulbo peneano, bulbo penieno]
  prostate: [prostata, prostaat]
  prostate_bed: [prostatic bed, prostate fossa]
  seminal_vesicles: [seminal vesicle, seminal ves, sem ves, sv, samenblasen, vesicules seminales, vesiculas seminales,
    vescicole seminali]
  urethra: [uretre, uretra, harnrohre]
  anal_canal: [anus, analkanal, canale anale]
  sigmoid: [sigmoid colon, sigma, sigmoide]
  bowel: [bowel bag, bowel space, spc bowel, intestine, darm, intestin, intestino]
  small_bowel: [small intestine, dunndarm, duenndarm, grele, intestin grele, intestino delgado, intestino tenue, dunne darm]
  large_bowel: [colon, large intestine, dickdarm, kolon]
  cauda_equina: [cauda, queue cheval, cola caballo]
  sacral_plexus: [sacral plex, lumbosacral plexus, plexus sacralis, plexus sacre, plexo sacro, plesso sacrale]
  uterus: [gebarmutter, utero]
  cervix: [zervix, col uterin]
  bone_marrow: [marrow, knochenmark, pelvic bone marrow, moelle osseuse, medula osea, midollo osseo, beenmerg]
  vagina: [vagin]
  genitals: [genitalia, external genitalia]
  lymph_nodes: [nodes, ln, lns, lymph node]
  # Head and neck
  spinal_cord: [cord, spinal crd, myelon, myelum, ruckenmark, rueckenmark, moelle, moelle epiniere, medula,
    medula espinal, medulla spinalis, midollo, midollo spinale, ruggenmerg]
  spinal_canal: [spinalkanal, canal medullaire, canal medular, canale midollare, canale spinale, wervelkanaal]
  mandible: [mandible bone, mandibula, mandibule, mandibola, unterkiefer, jaw, onderkaak]
  larynx: [laringe, kehlkopf]
  glottis: []
  esophagus: [oesophagus, osophagus, oesophage, esofago, esoph, speiserohre, slokdarm]
  oral_cavity: [mouth, mundhohle, mundhoehle, cavite buccale, cavidad oral, cavo orale, cavita orale, mondholte]
  lips: [lippen, levres, labios, labbra]
  pharynx: [pharyngeal constrictor, pharyngeal constrictors, pharynx const, constrictor, constrictors, musc constrict,
    constrictor muscle, faringe]
  thyroid: [thyroide, schilddruse, schilddruese, tiroides, tiroide, schildklier]
  trachea: [trachee, traquea, luftrohre]
  # Brain
  brain: [hirn, gehirn, cerveau, encephale, cerebro, encefalo, cervello, hersenen]
  brainstem: [brain stem, hirnstamm, tronc cerebral, tronco encefalico, tronco cerebral, troncoencefalo, hersenstam]
  optic_chiasm: [chiasm, chiasma, opt chiasm, optic chiasma, chiasma opticum, chiasma optique, chiasma ottico, quiasma,
    quiasma optico]
  pituitary: [hypophysis, hypophyse, hipofisis, ipofisi, hypofyse]
  hypothalamus: [hypothalmus]
  cerebellum: [kleinhirn, cervelet, cerebelo, cervelletto]
  # Thorax and abdomen
  heart: [herz, coeur, corazon, cuore, hart]
  coronary_lad: [lad, a lad, lad artery]
  aorta: [a aorta, aorte]
  great_vessels: [great ves, great vessel]
  bronchial_tree: [proximal bronchial tree, airway prox, bronchus, bronchi, airway, pbt]
  pacemaker: [cied, schrittmacher, herzschrittmacher, marcapasos]
  liver: [leber, foie, higado, fegato, lever]
  stomach: [magen, estomac, estomago, stomaco, maag]
  duodenum: [duodeno]
  pancreas: [pankreas]
  spleen: [milz, rate, bazo, milza, milt]
  gallbladder: [gall bladder, gallenblase]
  skin: [haut, peau, piel, cute, huid]

# With a side these get "_left", "_right", "_same" or "_opposite"; without one they denote both sides.
paired:
  femoral_head: [femur head, fem head, femoral heads, femur heads, femur, femurs, femur bone, femoral, fh, femur head neck,
    femoral head bone, femur head bone,
    femurkopf, huftkopf, hueftkopf, tete femorale, cabeza femoral, caput femoris, testa femorale, femore, heupkop]
  parotid: [parotids, parotis, parotide, parotida]
  submandibular: [submand, submands, submandibularis, smg, sous maxillaire, submaxilar, sottomandibolare]
  temporomandibular_joint: [tm joint, tmj, kiefergelenk, atm]
  carotid: [carotid artery, a carotid, a carotis, carotis, carotide, carotida]
  cochlea: [cochleae, cochlee, coclea]
  inner_ear: [internal ear, internals ear, innenohr, oreille interne, oido interno, orecchio interno]
  eye: [eyes, globe, eyeball, auge, oeil, ojo, occhio, oog]
  orbit: [orbits, orbita, orbite]
  cornea: [cornee, hornhaut]
  lens: [lenses, eye lens, linse, cristallin, cristalino, cristallino]
  optic_nerve: [optic nerves, optic nrv, opt nerve, opt nrv, sehnerv, nerf optique, nervus opticus, n opticus, opticus,
    nervio optico, nervo ottico, oogzenuw]
  retina: [retinas, retine, netzhaut]
  lacrimal: [lacrimalis, lacrymale, lagrimal, lacrimale, tranendruse]
  hippocampus: [hippocampi, hippocampe, hipocampo, ippocampo]
  temporal_lobe: [temporal lobes, temporallappen, lobulo temporal, lobo temporale]
  brachial_plexus: [brachial plex, brachial plexs, plexus, plexus brachialis, plexo braquial, plesso brachiale]
  lung: [lungs, total lung, both lungs, lunge, lungen, poumon, poumons, pulmon, pulmones, polmone, polmoni]
  breast: [breasts, mamma, brust, sein, mama, mammella, borst]
  chest_wall: [cw, thoraxwand, paroi thoracique, pared toracica, parete toracica]
  rib: [ribs, rib bone]
  humeral_head: [humerus head, humerus, humerus bone]
  kidney: [kidneys, niere, nieren, rein, reins, rinon, rinones, rene, reni, nier]
  ureter: [ureters, harnleiter]
  ovary: [ovaries, ovar, ovaire, ovario, ovaio]
  testis: [testes, testicle, testicles, hoden, testicule, testiculo, testicolo]

# Parts of an organ, and contours close to it, that take its limits. A contour of the whole organ is preferred.
parts:
  brainstem: [pons, midbrain, medulla oblongata]
  spinal_canal: [thecal sac]
  brain: [cerebrum]
  eye: [eye surf]
  glottis: [vocal cord, vocal cords]
  larynx: [larynx sg, supraglottic larynx, supraglottis]
  pharynx: [cricopharyngeus]
  heart: [pericardium]
  great_vessels: [vena cava, v venacava, venacava, svc, ivc, a pulmonary, pulmonary artery, v pulmonary, pulmonary vein]
  bronchial_tree: [carina]
  small_bowel: [jejunum, ileum, jejunum ileum, spc bowel small]
  large_bowel: [cecum, caecum]
  anal_canal: [anal sphincter]
  pancreas: [pancreas head, pancreas tail]
  kidney: [kidney cortex, renal cortex]
  urethra: [urethra prostatc, prostatic urethra]
  bone_marrow: [bone marrow act, active bone marrow]
  femoral_head: [femur neck, femoral neck]
  genitals: [penis, scrotum, vulva]
  vagina: [vagina wall, vaginal wall, vaginal cuff]

# Any segment of a `segmented` organ takes its limits. A `segment` word, a side or a vertebral level denotes one.
segmented: [spinal_cord, spinal_canal, cauda_equina, brainstem, optic_chiasm, optic_nerve, brachial_plexus, sacral_plexus,
  esophagus, pharynx, glottis, trachea, bronchial_tree, aorta, great_vessels, carotid, rib, duodenum, small_bowel, large_bowel,
  urethra, ureter, vagina, seminal_vesicles]
segment: [s, m, i, sup, mid, inf, superior, middle, inferior, upper, lower, cranial, caudal, ant, post, anterior, posterior,
  prox, proximal, dist, distal, main, core, surf, surface, nadj, cerv, cervical, cervicale, thor, thoracic, thoracique,
  dorsal, dorsale, toracica, toracico, lum, lumb, lumbar, lombaire, lombare, sac, sacral, hws, bws, lws, asc, ascending,
  desc, descending, decending, transverse, arch]
numbered: [rib, ribs]  # a number in these names is an index, not a margin

# Anatomy and implants for which the shipped protocols have no limit. Names combine these phrases with sides, numbers,
# `segment` words and `position` words. A word that can also denote an organ occurs only within a longer phrase.
position: [a, v, c, t, int, ext, internal, external, externals, lat, lateral, laterals, med, medial, central, centrals,
  apical, common, base, all, ri, ia, ib, ii, iia, iib, iii, iv, va, vb, vc, vi, vii, viii, ix, x, xi, xii, level]
no_limit: [
  # Vessels
  artery, vein, a femoral, v femoral, artery femoral, vein femoral, a humeral, cflx, circumflex, azygos, brachioceph,
  brachiocephs, brachiocephls, brachiocephalic, celiac, coeliac, a coronary, hypophyseal, iliac, jugular, mesenteric,
  portal, subclavian, subclavians, vertebral, thoracic duct,
  # Lymph nodes and spaces
  ln, lns, lymph, node, nodes, ax, axilla, axillary, pectoral, pectorals, subscap, subscaps, bronchpulm, bronchpulms,
  diaphragmatic, lliac, imn, imns, inguinal, inguinofem, intercostals, ligamentarter, mediastinals, neck, obturator,
  paraaortic, paramammary, paramammarys, parasternal, parasternals, pelvics, portahepatis, presacral, ln pulmonary,
  pulmonarys, sclav, supraclav, supraclavicular, supmammary, supmammarys, trachbrnchs, trachbronchs, spc, retrophar, retrophars, retrosty,
  # Bones, joints and cartilage
  knochen, hueso, osso, wirbel, wervel,
  bone, bones, bone temporal, bone lacrimal, skull, ethmoid, frontal, occipital, parietal, sphenoid, mastoid, nasal,
  palatine, zygomatic, zygomatics, maxilla, vomer, hyoid, cribriform plate, fossa, proc condyloid, proc coronoid, dens,
  vb, vbs, vertebra, vertebrae, sacrum, sternum, clavicle, scapula, radius, ulna, tibia, fibula, pelvis, pelvic, ilium,
  ischium, acetabulum, acetabulums, pubic symphys, pubic symphysis, femur base, femur shaft, femur joint, growth plate,
  joint, elbow, knee, glenohum, strct, suprapatel, tendon, tendon quad, cartlg thyroid, cartilage thyroid, cricoid, arytenoid,
  # Muscles and nerves
  musc, muscle, musc temporal, muscle temporal, digastric, masseter, platysma, pterygoid, sclmast, sternocleidomastoid,
  diaphragm, cn, nrv peripheral, nrv root, nerve root,
  # Head and neck
  lobe frontal, lobe occipital, lobe parietal, hemisphere, hemispheres, cerebrum, pineal, cist pontine, cist suprasellar,
  sys ventricular, scalp, sinus, maxilry, maxillary, nose, cavity nasal, nasalconcha, ear, incus, malleus, stapes, tongue,
  tongue oral, tonsil, hard palate, soft palate, subling, sublings, sublingual, parathyroid, nasopharynx, oropharynx,
  hypopharynx, laryngl pharynx,
  # Trunk
  thorax, mediastinum, thymus, atrium, ventricle, valve, aortic valve, mitral, pulmonic, tricuspid, lung lobe, lul, lll, rul,
  rml, rll, lung lul, lung lll, lung rul, lung rml, lung rll, areola, nipple, adrenal, kidney hilum, kidney hilums,
  kidney pelvis, spleen hilum, bile duct, appendix, lig hepatogastrc, peritoneum, perineum, skin peritoneum, skin perineum,
  parametrium, cavernosum, spongiosum, spermatic cord,
  # Surgery and implants
  scar, scar boost, edema, seroma, tumor bed, tumour bed, surgical bed, preop, postop, panc jejuno, ureter divert, stoma,
  bag ostomy, prosthesis, foley, catheter, leads, clip, clips]
