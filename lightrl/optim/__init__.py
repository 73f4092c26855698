"""Optimiser steps, target networks, and the metrics that updates record."""
