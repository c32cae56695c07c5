"""Loads and checks the training and validation patients before any worker starts."""

from collections.abc import Callable
from dataclasses import dataclass

from beamzero.cases.case import Case
from beamzero.cases.cohort import SYNTHETIC, get_case_name, list_cases, load_case
from beamzero.cases.protocols.adaptation.adapt import load_site_protocol
from beamzero.cases.protocols.adaptation.sites import GENERIC, get_protocol_site
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.protocols.protocol_file import is_shipped
from beamzero.cases.synthetic.sites import GENERATORS
from beamzero.dose.machine.model import load_machine
from beamzero.errors import InputError
from beamzero.networks.storage import select_class
from beamzero.planning.task import choose_protocol, prepare_patient
from beamzero.selfplay.config import MAX_TRAINED_BEAMS, TrainConfig
from beamzero.selfplay.tasks import PackedCase, TaskSampler

HOLD_OUT_PERIOD = 8
FIRST_GENERATED_SEED = 500_000  # a seed that no synthetic cohort reaches


@dataclass(frozen=True)
class Cohorts:
    """The training and validation cases. Cases that share a CT are one patient, and are all in the same list."""

    sampler: TaskSampler
    train: list[PackedCase]
    validation: list[PackedCase]


def list_patients(cases: list[PackedCase]) -> list[str]:
    """Return the distinct fingerprints of `cases`, in order."""
    return list(dict.fromkeys(case.patient for case in cases))


def load_cohorts(
    config: TrainConfig, warn: Callable[[str], None], sources: list[str] | None = None, is_legacy: bool = False
) -> Cohorts:
    """Load the cases of `config`, or `sources` in place of `config.cases`. Unusable ones are reported to `warn`.

    `is_legacy` selects the task sampler, as in `select_class`.
    """
    sampler: TaskSampler | None = None
    machine, sampler_type = load_machine(config.machine), select_class(TaskSampler, is_legacy)
    unmatched: dict[str, list[str]] = {}  # by protocol name, the expected structures that no patient has so far

    def load_cases(references: list[str]) -> list[PackedCase]:
        nonlocal sampler
        cases: list[PackedCase] = []
        failures = []
        checked: set[str | None] = set()  # the generated sites that have been loaded
        for reference in references:
            generated = SYNTHETIC.fullmatch(reference)
            if generated and generated["site"] in checked:  # this site's generator has passed the checks
                cases.append(PackedCase.from_reference(reference))
                continue
            try:
                case = load_case(reference)
                sampler = sampler or sampler_type(config, choose_protocol(case, config), machine)
                protocol = _select_protocol(sampler, case, any_site=bool(generated and not generated["site"]))
                matched = prepare_patient(case, protocol, config).matched
                # A generator has a shipped protocol's names, and would hide a name that no real patient matches.
                if not (case.synthetic and is_shipped(protocol)):
                    names = unmatched.get(protocol.name, _list_expected_structures(protocol))
                    unmatched[protocol.name] = [name for name in names if name not in matched]
                _check_beam_counts(sampler, case)
                cases.append(PackedCase.from_reference(reference) if case.synthetic else PackedCase.from_case(case))
                checked.update([generated["site"]] if generated else [])
            except InputError as error:
                failures.append(f"{get_case_name(reference)} is left out: {error}")
                if generated or len(failures) == len(references):
                    raise
        for failure in failures:
            warn(failure)
        return cases

    train = load_cases(sources or list_cases(config.cases, config.count, "train"))
    if config.val_cases or ((cohort := SYNTHETIC.fullmatch(config.cases)) and not cohort["seed"]):
        validation = load_cases(list_cases(config.val_cases or config.cases, config.val_count, "validation"))
        if shared := len(set(list_patients(train)) & set(list_patients(validation))):
            raise InputError(f"{shared} of the validation patients are also training patients")
    elif len(list_patients(train)) > 1:
        held_out = list_patients(train)[::-HOLD_OUT_PERIOD][: config.val_count]
        validation = [case for patient in held_out for case in train if case.patient == patient]
        train = [case for case in train if case.patient not in held_out]
    else:
        raise InputError(
            "training needs a second patient to validate on (cases on one CT are one patient): "
            "add one, or set val_cases="
        )
    if config.generated:
        sites = config.generated_sites or list(GENERATORS)
        references = [f"synthetic:{sites[n % len(sites)]}:{FIRST_GENERATED_SEED + n}" for n in range(config.generated)]
        train += load_cases(references)
    assert sampler
    if config.cases == "synthetic":
        if (name := sampler.protocol.name) != "prostate":
            warn(f"training the protocol {name} on synthetic prostates; set cases= for your own patients")
        return Cohorts(sampler, train, validation)
    for name, structures in unmatched.items():
        if absent := ", ".join(each for each in structures if config.structures.get(each) != ""):
            warn(f"no patient has the protocol's {absent} (protocol {name}); `beamzero inspect cases=` shows matches")
    return Cohorts(sampler, train, validation)


def _list_expected_structures(protocol: Protocol) -> list[str]:
    """Return the structures of `protocol` that some patient of a cohort should have.

    A shipped protocol's targets go by the cases' own names at other doses, and the generic one lists every organ.
    """
    if protocol.name == GENERIC:
        return []
    return list(protocol.get_rules("organ") if is_shipped(protocol) else protocol.get_rules("target", "organ"))


def _select_protocol(sampler: TaskSampler, case: Case, any_site: bool) -> Protocol:
    """Return the protocol that `sampler` gives `case`. Unless `any_site`, refuse one of another site."""
    suggested = load_site_protocol(case, sampler.config)
    protocol = suggested if sampler.by_site else sampler.protocol
    name, site = protocol.name, suggested.name
    if (
        not any_site
        and is_shipped(protocol)
        and GENERIC not in (name, site)
        and get_protocol_site(name) != get_protocol_site(site)
    ):
        raise InputError(f"the protocol is {name}, but the organs point to protocol={site}")
    return protocol


def _check_beam_counts(sampler: TaskSampler, case: Case) -> None:
    """Raise `InputError` if `case` cannot be played with the numbers of beams in `sampler`."""
    config, sizes = sampler.config, sampler.beam_counts
    if sizes[-1] > MAX_TRAINED_BEAMS:
        raise InputError(f"training takes 1 to {MAX_TRAINED_BEAMS} beams, not {sizes[-1]}")
    # Of the default range, the sizes that do not fit are simply not played.
    for beams in {sizes[0], sizes[-1]} if config.beams is not None or config.game.other_beams else {None}:
        task = sampler.create_nominal_task(case, beams, tuned=False)
        if len(task.rules.fixed) == task.rules.beams:
            raise InputError("every beam is fixed, so there is nothing to learn")
