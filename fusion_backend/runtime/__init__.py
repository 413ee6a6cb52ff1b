"""From a graph to steps that run: for this CPU, these threads and each call's shapes.

At bind, fused nodes are opened into units, which are lowered as wholes, and the units are dealt to
stages: native segments, with torch between them where it is needed. At the first call with some
shapes, a segment lowers its units to a plan, and keeps that.
"""
