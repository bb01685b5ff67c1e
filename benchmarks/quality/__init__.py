"""How good is the default policy, beside the best single action and other libraries' policies?"""
