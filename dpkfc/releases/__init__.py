"""What a run can release: trained weights, a posterior, a generator, a curve, a shared model."""
