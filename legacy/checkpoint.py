"""A checkpoint of the ring network, which plans well only for what it was trained on."""

from beamzero.fmo.scorer import Setup
from beamzero.legacy.ring_network import RingNetwork
from beamzero.networks.checkpoint import Checkpoint


class RingCheckpoint(Checkpoint):
    network_type, is_legacy = RingNetwork, True

    def find_mismatch(self, setup: Setup, beam_count: int) -> str | None:
        """Return why `beam_count` beams for `setup` lie outside the network's training, or None if they do not."""
        trained, patient = self.provenance, setup.patient
        known, rules = trained.protocol.structures, patient.protocol.structures
        if not setup.candidates.coplanar:
            return "the candidate beams are not coplanar"
        # The features name no structure, so the network generalises to other doses and organs of the same site.
        sites = (patient.intent.site, patient.intent.anatomy) if patient.intent else ()
        unknown = [n for n in patient.matched if n not in known or known[n].role != rules[n].role]
        if unknown and trained.protocol.name not in sites:
            return f"it was trained for {trained.protocol.name}, which has no {', '.join(unknown)}"
        if any(rule.role == "organ" for rule in known.values()) and len(patient.matched) == len(patient.targets):
            return f"the case has none of the organs of {trained.protocol.name}"
        if setup.family != trained.family:
            return f"it was trained for the {trained.family} objective"
        if not min(trained.beam_counts) <= beam_count <= max(trained.beam_counts):
            return f"it was trained on {', '.join(map(str, trained.beam_counts))} beams"
        return None
