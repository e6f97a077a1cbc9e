"""Hamiltonian dynamics and the No-U-Turn trajectory, for any potential function."""
