"""Conversions of stored data from earlier formats. Each is applied once, at load, in memory."""
