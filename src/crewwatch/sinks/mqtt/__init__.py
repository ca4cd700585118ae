"""MQTT: the connection, the output, and the fleet as subscribers see it."""
