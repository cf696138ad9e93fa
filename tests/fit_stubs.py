"""Patches that shorten `floodfan.fit` without changing the posterior of its final scheme."""

from dataclasses import replace
from functools import partial

import pytest

import floodfan
from floodfan.calibration.optimization import HIGH_DIMENSIONAL_SEARCH
from floodfan.fitting import adaptation, pipeline
from floodfan.inference.sampling import sample_posterior


def patch_optimizers(patch=None):
    """Keep the pre-trained weights, draw a tenth of the samples, and stop the auxiliary search after 10 generations.

    Without `patch`, the change lasts until the process exits.
    """
    patch = patch or pytest.MonkeyPatch()
    effort = adaptation._SHORT_RECORD_EFFORT._replace(known_rain_issue_count=600, unknown_rain_issue_count=400)
    options = HIGH_DIMENSIONAL_SEARCH._replace(max_generation_count=10)
    patch.setattr(adaptation, "minimize_loss", lambda compute_loss, weights, *_: weights)
    patch.setattr(adaptation, "_SHORT_RECORD_EFFORT", effort)
    patch.setattr(adaptation, "_LONG_RECORD_EFFORT", effort)
    patch.setattr(pipeline, "fit_auxiliary_sets", partial(pipeline.fit_auxiliary_sets, options=options))


def fit_with_short_holdout(basin, **options):
    """Return the final scheme of `floodfan.fit`. Only its holdout fit has `patch_optimizers`, and 16 draws a chain."""
    fit_holdout = pipeline.fit_holdout

    def sample_briefly(log_likelihood, prior, config, **keywords):
        return sample_posterior(log_likelihood, prior, replace(config, draws=16, particle_count=256), **keywords)

    def fit_short_holdout(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch_optimizers(patch)
            patch.setattr("floodfan.calibration.pipeline.sample_posterior", sample_briefly)
            return fit_holdout(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "fit_holdout", fit_short_holdout)
        return floodfan.fit(basin, **options)
