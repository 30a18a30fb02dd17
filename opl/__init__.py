from opl.akorn import AKOrN
