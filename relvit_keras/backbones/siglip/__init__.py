"""SigLIP and SigLIP 2. KerasHub has their layers, but reads no `transformers` checkpoint."""
