"""Facts, the state they fold into, the rules and the alert lifecycle. No I/O and no clock."""
