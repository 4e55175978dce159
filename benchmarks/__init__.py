"""Benchmarks of newtonjax against other libraries. Usage: python -m benchmarks.<name>"""
