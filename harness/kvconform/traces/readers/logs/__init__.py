"""What gateways, tracers and servers log of a call. No message here quotes a value of a request."""
