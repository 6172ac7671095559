"""A small, model-written table of countries, and counterfactual edits of it in CounterFact's flat format."""

import random

# A country, its capital, a main language and its continent.
_COUNTRIES = """
Albania,Tirana,Albanian,Europe; Algeria,Algiers,Arabic,Africa; Angola,Luanda,Portuguese,Africa;
Argentina,Buenos Aires,Spanish,America; Austria,Vienna,German,Europe; Bahrain,Manama,Arabic,Asia;
Bangladesh,Dhaka,Bengali,Asia; Barbados,Bridgetown,English,America; Belgium,Brussels,Dutch,Europe;
Belize,Belmopan,English,America; Bhutan,Thimphu,Dzongkha,Asia; Botswana,Gaborone,English,Africa;
Brazil,Brasilia,Portuguese,America; Bulgaria,Sofia,Bulgarian,Europe; Cambodia,Phnom Penh,Khmer,Asia;
Cameroon,Yaounde,French,Africa; Canada,Ottawa,English,America; Chile,Santiago,Spanish,America;
China,Beijing,Chinese,Asia; Colombia,Bogota,Spanish,America; Costa Rica,San Jose,Spanish,America;
Croatia,Zagreb,Croatian,Europe; Cuba,Havana,Spanish,America; Denmark,Copenhagen,Danish,Europe;
Ecuador,Quito,Spanish,America; Egypt,Cairo,Arabic,Africa; El Salvador,San Salvador,Spanish,America;
Estonia,Tallinn,Estonian,Europe; Ethiopia,Addis Ababa,Amharic,Africa; Finland,Helsinki,Finnish,Europe;
France,Paris,French,Europe; Gabon,Libreville,French,Africa; Germany,Berlin,German,Europe; Ghana,Accra,English,Africa;
Greece,Athens,Greek,Europe; Guinea,Conakry,French,Africa; Guyana,Georgetown,English,America;
Haiti,Port-au-Prince,French,America; Honduras,Tegucigalpa,Spanish,America; Hungary,Budapest,Hungarian,Europe;
Iceland,Reykjavik,Icelandic,Europe; India,New Delhi,Hindi,Asia; Iran,Tehran,Persian,Asia; Iraq,Baghdad,Arabic,Asia;
Ireland,Dublin,English,Europe; Italy,Rome,Italian,Europe; Jamaica,Kingston,English,America; Japan,Tokyo,Japanese,Asia;
Jordan,Amman,Arabic,Asia; Kenya,Nairobi,Swahili,Africa; Laos,Vientiane,Lao,Asia; Latvia,Riga,Latvian,Europe;
Lebanon,Beirut,Arabic,Asia; Liberia,Monrovia,English,Africa; Libya,Tripoli,Arabic,Africa;
Lithuania,Vilnius,Lithuanian,Europe; Madagascar,Antananarivo,Malagasy,Africa; Malawi,Lilongwe,English,Africa;
Malaysia,Kuala Lumpur,Malay,Asia; Malta,Valletta,Maltese,Europe; Mexico,Mexico City,Spanish,America;
Mongolia,Ulaanbaatar,Mongolian,Asia; Morocco,Rabat,Arabic,Africa; Mozambique,Maputo,Portuguese,Africa;
Namibia,Windhoek,English,Africa; Nepal,Kathmandu,Nepali,Asia; Nicaragua,Managua,Spanish,America;
Nigeria,Abuja,English,Africa; Norway,Oslo,Norwegian,Europe; Oman,Muscat,Arabic,Asia; Pakistan,Islamabad,Urdu,Asia;
Paraguay,Asuncion,Spanish,America; Peru,Lima,Spanish,America; Poland,Warsaw,Polish,Europe;
Portugal,Lisbon,Portuguese,Europe; Qatar,Doha,Arabic,Asia; Romania,Bucharest,Romanian,Europe;
Rwanda,Kigali,Kinyarwanda,Africa; Saudi Arabia,Riyadh,Arabic,Asia; Scotland,Edinburgh,English,Europe;
Senegal,Dakar,French,Africa; Serbia,Belgrade,Serbian,Europe; Slovakia,Bratislava,Slovak,Europe;
Slovenia,Ljubljana,Slovene,Europe; Somalia,Mogadishu,Somali,Africa; South Korea,Seoul,Korean,Asia;
Spain,Madrid,Spanish,Europe; Suriname,Paramaribo,Dutch,America; Sweden,Stockholm,Swedish,Europe;
Switzerland,Bern,German,Europe; Syria,Damascus,Arabic,Asia; Tanzania,Dodoma,Swahili,Africa; Thailand,Bangkok,Thai,Asia;
Togo,Lome,French,Africa; Tunisia,Tunis,Arabic,Africa; Uganda,Kampala,English,Africa; Ukraine,Kyiv,Ukrainian,Europe;
Uruguay,Montevideo,Spanish,America; Uzbekistan,Tashkent,Uzbek,Asia; Venezuela,Caracas,Spanish,America;
Vietnam,Hanoi,Vietnamese,Asia; Wales,Cardiff,English,Europe; Zambia,Lusaka,English,Africa;
Zimbabwe,Harare,English,Africa
"""
# No training row mentions these, so that held-out edits are judged on locality prompts that the editor never saw.
_HELD_OUT_NEIGHBOURS = """
Afghanistan,Kabul,Persian,Asia; Andorra,Andorra la Vella,Catalan,Europe; Armenia,Yerevan,Armenian,Asia;
Australia,Canberra,English,Australia; Azerbaijan,Baku,Azerbaijani,Asia; Belarus,Minsk,Russian,Europe;
Burundi,Gitega,Kirundi,Africa; Cyprus,Nicosia,Greek,Europe; England,London,English,Europe;
Eritrea,Asmara,Tigrinya,Africa; Guatemala,Guatemala City,Spanish,America; Indonesia,Jakarta,Indonesian,Asia;
Kazakhstan,Astana,Kazakh,Asia; Kuwait,Kuwait City,Arabic,Asia; Mauritania,Nouakchott,Arabic,Africa;
Moldova,Chisinau,Romanian,Europe; North Korea,Pyongyang,Korean,Asia; Panama,Panama City,Spanish,America;
Russia,Moscow,Russian,Europe; Sudan,Khartoum,Arabic,Africa; Turkey,Ankara,Turkish,Asia
"""
# For each of those three: ways to ask for it, and the false answers that edits give.
_RELATIONS = (
    (
        ("The capital of {} is", "The capital city of {} is", "{} has its capital in", "The government of {} sits in"),
        "Athens Beijing Berlin Boston Cairo Chicago Dublin London Madrid Moscow Paris Rome Sydney Tokyo Toronto Vienna",
    ),
    (
        ("The main language of {} is", "In {}, most people speak", "The people of {} speak", "The language of {} is"),
        "Arabic Chinese Danish Dutch English French German Greek Italian Japanese Korean Polish Russian Spanish",
    ),
    (
        ("{} is a country in", "{} lies on the continent of", "The continent of {} is", "{} is located in"),
        "Africa America Antarctica Asia Australia Europe",
    ),
)
_EDITS_OF_A_FACT = 4


def facts() -> list[dict[str, str]]:
    """Every fifth country serves only as a neighbour, so that a held-out subject is in no training row at all."""
    countries, unseen = _table(_COUNTRIES), _table(_HELD_OUT_NEIGHBOURS)
    unseen_rng = random.Random(1)
    rng, neighbours, rows = random.Random(0), countries[::5], []
    for country in (country for country in countries if country not in neighbours):
        for column, (templates, answers) in enumerate(_RELATIONS, start=1):
            false = [answer for answer in answers.split() if answer != country[column]]
            for target in rng.sample(false, _EDITS_OF_A_FACT):
                (asked, again), neighbour = rng.sample(templates, 2), rng.choice(neighbours)
                row = {"subject": country[0], "prompt": asked.format(country[0]), "target_new": target}
                row |= {"ground_truth": country[column], "rephrase_prompt": again.format(country[0])}
                locality = {
                    "locality_prompt": rng.choice(templates).format(neighbour[0]),
                    "locality_ground_truth": neighbour[column],
                }
                other = unseen_rng.choice(unseen)
                locality["held_out_locality_prompt"] = unseen_rng.choice(templates).format(other[0])
                locality["held_out_locality_ground_truth"] = other[column]
                rows.append(row | locality)
    return rows


def _table(text: str) -> list[list[str]]:
    return [entry.strip().split(",") for entry in text.split(";")]
