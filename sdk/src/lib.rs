//! Both ends of the BMA Executor Protocol.
