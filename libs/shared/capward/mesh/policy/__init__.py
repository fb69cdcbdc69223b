"""Pure rules: what the registry grants, attestation and eligibility. No I/O."""
