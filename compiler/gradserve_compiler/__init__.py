"""Turns a request's steps into a job.

reading/ checks the steps and builds their program. transforms/ differentiates, batches and
simplifies programs. lowering/ turns a program into a schedule of kernels, which running/ runs.
"""
