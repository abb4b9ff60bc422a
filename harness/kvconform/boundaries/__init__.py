"""The boundary sweep, which probes a deployment at the prompt lengths that its layout makes special."""
