"""Everything that goes through an MQTT broker: publishing, the fleet view, requests and the subscriber."""
