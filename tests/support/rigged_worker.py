"""Ray's workers load this first, so that a replica's kernels are rigged."""

import rigged

rigged.install()
