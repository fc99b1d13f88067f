"""`laya-plugins stream`: deciding the records of a Kafka topic."""
