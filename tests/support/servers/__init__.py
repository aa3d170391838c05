"""Servers on loopback, and stand-ins for remote stores."""
