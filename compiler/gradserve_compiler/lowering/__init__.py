"""Turns a program into nodes, fuses those, and schedules their kernels and buffers."""
