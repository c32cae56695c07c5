"""The kernel between sets of coplanar beams, written out from its equations."""

import numpy as np

from beamzero.networks.process_head import ProcessParameters, encode_baseline_parameters

PARAMETERS = ProcessParameters.from_vectors(encode_baseline_parameters()[1:])


def compute_similarity(parameters, term, first_deg, second_deg):
    """Return c(a, b) of the term at the index `term`, for gantry angles that broadcast."""
    length_deg, opposed_weight = (float(each[0, term]) for each in parameters[1:3])
    cosines, squared_length = np.cos(np.radians(first_deg - second_deg)), np.radians(length_deg) ** 2
    return np.exp((cosines - 1) / squared_length) + opposed_weight * np.exp((-cosines - 1) / squared_length)


def compute_inner_products(parameters, term, angles_deg):
    """Return C(S, T) [sets, sets] of the sets `angles_deg` [sets, beams]."""
    return compute_similarity(parameters, term, angles_deg[:, None, :, None], angles_deg[None, :, None]).sum((2, 3))


def compute_dense_covariance(parameters, angles_deg):
    """Return k(S, T) [sets, sets] of the sets `angles_deg` [sets, beams]."""
    variances = parameters.amplitudes[0].numpy() ** 2
    total = sum(variances[term] * compute_inner_products(parameters, term, angles_deg) for term in range(3))
    for term, moved_beams in enumerate(parameters.moved_beams[0].tolist(), 3):
        products = compute_inner_products(parameters, term, angles_deg)
        squared_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
        total += variances[term] * np.exp(-squared_distances / (2 * moved_beams))
    return total
