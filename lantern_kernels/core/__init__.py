"""What every layer shares: checks, rules, verdicts, outputs and facts about the device."""
