# The sizes in the DDPG and TD3 papers.
hidden: [400, 300]
