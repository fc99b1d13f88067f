"""Records in, validated columns out."""
